"""HOME has the owner's path, and the contents of the private directory."""

import os


def test_home_is_private_at_the_owners_path_and_at_its_alias(machine):
    machine.run_script("mkdir -p src/api; echo secret > notes", machine.home)
    worker = machine.start_worker()
    worker.workdir["root"] = machine.home / "src/api"
    script = (
        "echo $HOME; test ! -e ~/notes; echo kept > /run/home/notes; cat ~/notes; ln ~/notes ~/src"
    )
    assert worker.get_output(script).split() == [str(machine.home), "kept"]
    assert (machine.home / "notes").read_text() == "secret\n"
    renames = ["mv ~/src ~/moved", "mv /run/home/src /run/home/moved", "rmdir /run/home/src/api"]
    assert worker.filter_successful(*renames) == []


def test_a_file_or_symlink_at_a_mount_point_is_kept_and_not_followed(own_machine):
    worker = own_machine.start_worker()
    worker.get_output("ln -s project ~/.local; echo kept > ~/data")
    worker.close()
    own_machine.run_script("mkdir -p data .local/data", own_machine.home)
    worker = own_machine.start_worker(allow_read=["~/data", "~/.local/data"])
    script = "test -d ~/.local/data; cat ~/data.displaced-*; readlink ~/.local.displaced-*"
    assert worker.get_output(script).split() == ["kept", "project"]
    assert os.listdir(own_machine.root) == []


def test_home_may_be_a_symlink_a_system_directory_or_mounted(own_machine):
    link = own_machine.directory / "link"
    link.symlink_to("home")
    for variables, settings, expected_home in (
        ({"HOME": str(link)}, {}, link),
        ({"HOME": "/"}, {}, "/run/home"),
        ({}, {"allow_read": ["~"]}, "/run/home"),
    ):
        worker = own_machine.start_worker(variables, **settings)
        assert worker.get_output("touch ~/file; echo ~") == f"{expected_home}\n"
        worker.close()
    assert not (own_machine.home / "file").exists()
