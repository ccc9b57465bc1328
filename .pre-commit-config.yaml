# `pre-commit install` sets these up. ruff runs before each commit, and the slower checks before each push.
default_install_hook_types: [pre-commit, pre-push]
default_stages: [pre-commit]
minimum_pre_commit_version: "3.2"

repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: ruff check --fix --force-exclude
        language: python
        additional_dependencies: [ruff==0.17.8]
        types: [python]
        require_serial: true
      - id: ruff-format
        name: ruff format
        entry: ruff format --force-exclude
        language: python
        additional_dependencies: [ruff==0.17.8]
        types_or: [python, markdown]
        require_serial: true
      - id: conflict-markers
        name: no merge conflict markers
        entry: '^(<{7}|>{7}) '
        language: pygrep
        types: [text]

      # These two need the project's dependencies, so they run in the active environment.
      - id: mypy
        name: mypy
        entry: mypy
        language: system
        files: ^(ep_moe/|pyproject\.toml$)
        pass_filenames: false
        stages: [pre-push]
      - id: lint-imports
        name: imports point one way
        entry: lint-imports
        language: system
        files: ^(ep_moe/|pyproject\.toml$)
        pass_filenames: false
        stages: [pre-push]
