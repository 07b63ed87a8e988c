# The hooks run the programs of the active environment, which `pip install -e ".[dev]"` provides.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: ruff check --force-exclude --fix
        language: system
        types_or: [python, pyi]
        require_serial: true
      - id: ruff-format
        name: ruff format
        entry: ruff format --force-exclude
        language: system
        types_or: [python, pyi, markdown]
        require_serial: true
      - id: pyright
        name: pyright
        entry: pyright src
        language: system
        files: ^(src/|pyproject\.toml$)
        pass_filenames: false
