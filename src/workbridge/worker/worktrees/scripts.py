"""The shell scripts that clone and inspect a conversation worktree.

They always run in a sandbox: a repository can name programs for git to run, and other
repositories for it to read objects from.
"""

from pathlib import Path
from shlex import quote

NO_UNSAVED_WORK = "no unsaved work"

_CLONE_SCRIPT = r"""
set -eo pipefail
source=$PWD
git clone --quiet --no-checkout --no-hardlinks --dissociate --origin source -- . "$target"
cd "$target"
inherited=$(git symbolic-ref --quiet --short HEAD || true)
git remote remove source

# Copy the source's remotes, so that fetch and push reach the same repositories as in the source.
{ git -C "$source" config --local --null --get-regexp \
    '^(remote\..*\.(url|pushurl|promisor|partialclonefilter)|user\.(name|email))$' || true; } |
while IFS= read -r -d '' entry; do
    key=${entry%%$'\n'*}
    git config --add "$key" "${entry#*$'\n'}"
    if [[ $key == remote.*.url ]]; then
        name=${key#remote.} name=${name%.url}
        git config "remote.$name.fetch" "+refs/heads/*:refs/remotes/$name/*"
    fi
done
git fetch --quiet --no-tags --no-auto-maintenance --update-shallow -- "$source" \
    '+refs/remotes/*:refs/remotes/*'
if default=$(git -C "$source" symbolic-ref --quiet refs/remotes/origin/HEAD); then
    git symbolic-ref refs/remotes/origin/HEAD "$default"
fi
excludes=$(git -C "$source" rev-parse --path-format=absolute --git-path info/exclude)
if [[ -f $excludes ]]; then mkdir -p .git/info && cp "$excludes" .git/info/exclude; fi

if git rev-parse --quiet --verify HEAD >/dev/null; then
    git -c checkout.workers=4 checkout --quiet --force --no-track -B "$branch" HEAD
else
    git symbolic-ref HEAD "refs/heads/$branch"
fi
# List the source's commits, as rev-list exclusions: even if unpushed, they are not unsaved work.
git rev-parse --all | sed 's/^/^/' > .git/workbridge-inherited
"""

MARK_SETUP_FINISHED = "touch -c .git/workbridge-inherited"

# Prints the branch's ref and the commit, each on a line that is empty if there is none.
PRINT_HEAD = '''git rev-parse --git-dir >/dev/null &&
printf '%s\\n' "$(git symbolic-ref --quiet HEAD)" "$(git rev-parse --quiet --verify HEAD)"'''

# Prints NO_UNSAVED_WORK and exits with 0 only if deleting the worktree would lose nothing.
# It checks every repository in the tree: submodules, nested clones and worktrees, even if ignored.
CHECK_UNSAVED_WORK = rf"""
set -eo pipefail
export GIT_OPTIONAL_LOCKS=0
setup_marker=$PWD/.git/workbridge-inherited
test -f "$setup_marker"
find . -name .git -prune -print0 | while IFS= read -r -d '' git_path; do (
    [[ -d $git_path || -s $git_path ]] || exit 0  # uv marks its caches with an empty .git file
    cd "${{git_path%/.git}}"
    export GIT_DIR=.git
    changes=$(git status --porcelain --untracked-files=normal --ignore-submodules=none)
    status_exempt=$(git ls-files -v | sed -n '/^[a-zS]/p')
    stashes=$(git for-each-ref refs/stash)
    inherited=$(git rev-parse --git-common-dir)/workbridge-inherited
    [[ -f $inherited ]] || inherited=/dev/null
    unpushed=$(git rev-list -n 1 --ignore-missing --stdin --all --not --remotes < "$inherited")
    # An ignored file is work too, unless setup created it or it is in a cache that tools rebuild.
    ignored=$(git ls-files -z --others --ignored --exclude-standard --directory |
        while IFS= read -r -d '' path; do
            find "./${{path%/}}" \( -name .git -o -name node_modules -o -name __pycache__ \
                -o -name '*.egg-info' -o -type d \
                -exec test -e {{}}/CACHEDIR.TAG -o -e {{}}/pyvenv.cfg \; \) -prune \
                -o ! -type d -cnewer "$setup_marker" -print -quit || exit
        done)
    [[ -z $changes$status_exempt$stashes$unpushed$ignored ]]
) done
echo {NO_UNSAVED_WORK}
"""


def build_clone_script(target: Path, branch: str) -> str:
    """Return a script that clones its working directory into `target`, on a new `branch`."""
    return f"target={quote(str(target))} branch={quote(branch)}{_CLONE_SCRIPT}"
