# The channel's client for `job`, `changes` and tool calls: `. client.bash VERB [ARG...]`.
#
# It replaces the shell that sources it, and exits with the status that the worker sends. That shell
# may have any options, functions and variables. `shell_peer.py` defines the messages and the port.

unset -f builtin

# Send the arguments, if any. Then handle messages until the worker requests the environment.
_workbridge_relay() {
    { builtin local -; builtin set +euvx; } 2>/dev/null
    builtin local LC_ALL=C TMOUT= REPLY
    builtin trap - DEBUG ERR RETURN
    if (($#)); then
        builtin trap '' PIPE # If the worker rejects the request early, its message says why.
        builtin printf '%s\0' "$WORKBRIDGE_CHANNEL_SECRET" "${BASHPID-0}" "$#" "$@" >&9 2>/dev/null
        builtin trap - PIPE
    fi
    while builtin read -r -d '' -u 9; do # IFS does not apply to REPLY.
        builtin set -- "${REPLY:0:1}" "${REPLY:1}"
        case $1 in
        1 | 2) builtin printf %s "$2" >&"$1" ;;
        3) builtin exit "$2" ;;
        4) builtin printf '\0' >&9 ;;
        5) builtin return ;;
        6) builtin command -p head -c "${2:1}" <&9 >&"${2:0:1}" @MARKER@<&- && builtin printf '\0' >&9 ;;
        esac || builtin exit
    done
    builtin echo "workbridge: the worker closed the connection" >&2
    builtin exit 125
}

{
    _workbridge_relay "$@"
    { builtin pwd -P && builtin printf '\0' && /usr/bin/env -0 && builtin printf '\0'; } >&9 &&
        _workbridge_relay
    builtin exit 125
} 9<>/dev/tcp/127.0.0.1/@PORT@ ||
    builtin echo "workbridge: cannot connect to the worker. This needs a bash that was built with" \
        "/dev/tcp (--enable-net-redirections), in the command's own network namespace." >&2
builtin exit 125
