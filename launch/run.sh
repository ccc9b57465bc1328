#!/usr/bin/env bash
# Set up, then generate text with an expert-parallel model. Arguments go to `ep-moe run`.
exec "$(dirname "$0")/node.sh" run "$@"
