"""The only interface from a command to the worker.

Each command gets a secret that is valid while it runs, so every request is attributed to that
command's operation. There are two clients. `client.bash` serves `job`, `changes` and tool calls,
over a loopback port. `inside` transfers a program's files, over a Unix socket. It does all file
access, so that access has only the sandbox's privileges.
"""
