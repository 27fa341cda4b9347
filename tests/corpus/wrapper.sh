#!/bin/sh
# Starts a program as a start-up script would, and stays as its parent.
echo "starting $(basename "$1") on $(uname -n)"
"$@"
echo "ended with status $?"
