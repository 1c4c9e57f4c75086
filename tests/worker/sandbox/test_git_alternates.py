"""Commands can read the objects that the owner's repository borrows, and no others."""

CREATE_SOURCE = """
git init -q ~/source; cd ~/source; mkdir web; echo 0 > web/n; git add .; git commit -qm borrowed
"""
READ_HEAD = "git log --format=%s"


def test_a_shared_clone_works_through_a_chain_of_alternates(machine):
    machine.run_script(
        f"{CREATE_SOURCE} git clone -qs . ~/middle; git clone -qs ~/middle ~/project\n"
        "git -C ~/project worktree add -q .worktrees/a"
    )
    worker = machine.start_worker()
    result = worker.run(
        f"set -e; git commit -qm new --allow-empty; git clone -q . a; git clone -qs . b; cd a\n"
        f"{READ_HEAD}"
    )
    assert (result.stdout, result.stderr, result.notes) == ("new\nborrowed\n", "", [])
    lane = {"root": machine.root / ".worktrees/a", "parent_checkout": machine.root}
    assert worker.get_output(READ_HEAD, **lane) == "borrowed\n"
    assert worker.get_output(READ_HEAD, root=machine.root / "web") == "new\nborrowed\n"
    forbidden_commands = "touch ~/source/.git/objects/new", "cat ~/source/.git/config"
    assert worker.filter_successful(*forbidden_commands, "cat ~/source/web/n") == []


def test_a_nested_clone_that_the_owner_makes_later_works(own_machine):
    worker = own_machine.start_worker()
    worker.get_output("true")
    own_machine.run_script(
        f"{CREATE_SOURCE} git clone -q --reference . file://$PWD ~/project/inner"
    )
    assert worker.get_output(f"cd inner; {READ_HEAD}") == "borrowed\n"


def test_a_path_that_a_command_writes_is_not_mounted(machine):
    machine.create_repository()
    machine.run_script(CREATE_SOURCE)
    objects = machine.home / "source/.git/objects"
    worker = machine.start_worker()
    for script, is_quarantined in (
        (f"echo {objects} > .git/objects/info/alternates", True),
        ("echo ../../../source/.git/objects > .git/objects/info/alternates", True),
        (f"mkdir x; echo {objects} > x/alternates; mv -T x .git/objects/info", True),
        (f"git init -q inner; echo {objects} > inner/.git/objects/info/alternates", True),
        (f"ln -s {objects} link; echo $PWD/link > .git/objects/info/alternates", False),
        (f"rm link; mkdir -p link/{{info,pack}}; echo {objects} > link/info/alternates", False),
    ):
        result = worker.run(f"set -e; {script}")
        assert (result.status, bool(result.notes)) == (0, is_quarantined), script
        worker.wait_for_result(worker.send_request("discard"))
        assert worker.filter_successful(f"ls {objects}") == []
