#!/bin/sh
# install.sh PYTHON EXTRAS: installs this checkout, and leaves the GPU libraries that PYTHON already has as they are.
set -eu
python=$1
root=$(cd "$(dirname "$0")/.." && pwd)
constraints=$(mktemp)

"$python" - "$root/constraints.txt" >"$constraints" <<'PYTHON'
import re
import sys
from importlib.metadata import distributions, version


def plain(name):
    return re.sub(r"[-_.]+", "-", name).lower()


present = {plain(each.name) for each in distributions() if each.name}
# These were built against each other, so pip must fail rather than replace one.
for name in sorted(present):
    if re.fullmatch(r"torch(vision|audio)?|(pytorch-)?triton|transformer-engine.*|apex|flash-attn.*", name):
        print(f"{name}=={version(name)}")
# What the base lacks comes in the version that the tests pass with.
for line in open(sys.argv[1]):
    if "==" in line and plain(line.partition("==")[0]) not in present:
        print(line.strip())
PYTHON

# This takes the place of NGC's own constraints, which would forbid upgrading anything.
PIP_CONSTRAINT=$constraints "$python" -m pip install --no-cache-dir "$root${2:+[$2]}"
rm -rf "$constraints" "$root/build" "$root"/*.egg-info
