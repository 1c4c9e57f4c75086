"""The next command sees what the owner has replaced on the host."""

INSTALL_FUNCTION = r"""
install_tool() {
  mkdir -p $1/bin; printf '#!/bin/sh\necho %s\n' $2 > $1/bin/tool; chmod +x $1/bin/tool
}
"""


def test_a_reinstalled_toolchain_is_found(machine):
    worker = machine.start_worker(
        {"PATH": f"{machine.home}/sdk/current/bin:{machine.environment['PATH']}"}
    )
    for script, expected_output in (
        (":", "absent"),
        ("install_tool sdk/current installed", "installed"),
        ("rm -r sdk/current; install_tool sdk/current reinstalled", "reinstalled"),
        ("mv sdk old; install_tool sdk/1 moved; ln -s 1 sdk/current", "moved"),
        ("install_tool sdk/2 switched; ln -sfn 2 sdk/current", "switched"),
        ("install_tool pipx linked; ln -sf ~/pipx/bin/tool sdk/2/bin/tool", "linked"),
    ):
        machine.run_script(INSTALL_FUNCTION + script, machine.home)
        for _ in range(2):  # the second command starts the watches
            assert worker.get_output("tool || echo absent") == f"{expected_output}\n"


def test_an_allowed_file_that_is_saved_by_rename_has_its_new_content(machine):
    machine.run_script("echo 0 | tee ~/notes ~/output")
    worker = machine.start_worker(
        allow_read=[machine.home / "notes"], allow_write=[machine.home / "output"]
    )
    for number, name in enumerate(("notes", "output", "notes"), 1):
        worker.get_output("true")
        machine.run_script(f"echo {number} > ~/draft; mv ~/draft ~/{name}")
        assert worker.get_output(f"cat ~/{name}") == f"{number}\n"


def test_an_unrelated_change_keeps_the_sandbox(own_machine):
    own_machine.run_script("echo 0 > ~/notes")
    worker = own_machine.start_worker(allow_read=[own_machine.home / "notes"])
    worker.get_output("true")
    (bubblewrap,) = worker.process.children()
    own_machine.run_script("echo 1 > ~/notes; mkdir ~/other")
    assert worker.get_output("cat ~/notes") == "1\n"
    assert worker.process.children() == [bubblewrap]
