#!/usr/bin/env bash
# Add the run records in a folder to origin's history branch, leaving the checkout as it is.
# If the folder has examples/, Hypothesis's database of failing cases, it replaces the branch's copy.
# Usage: keep-records.sh FOLDER
set -euo pipefail

records=$(realpath "$1")
branch=rudnn-history
scratch=$(mktemp -d)
trap 'rm -r "$scratch"' EXIT

for attempt in 1 2 3 4 5; do
    export GIT_INDEX_FILE="$scratch/index-$attempt"
    parent=()
    if git fetch --quiet origin "$branch"; then
        git read-tree FETCH_HEAD
        parent=(-p FETCH_HEAD)
    fi
    git --work-tree="$records" add --ignore-removal -- '*.json'
    if [ -d "$records/examples" ]; then
        git --work-tree="$records" add --all -- examples
    fi
    commit=$(git -c user.name=rudnn -c user.email=rudnn@localhost \
        commit-tree "${parent[@]}" -m "Record the runs of $(git rev-parse --short HEAD)" "$(git write-tree)")
    # Every record has a name of its own, so a lost race only means starting from the newer branch.
    if git push --quiet origin "$commit:refs/heads/$branch"; then
        exit 0
    fi
    sleep "$attempt"
done
echo "The records could not be pushed to $branch." >&2
exit 1
