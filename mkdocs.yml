site_name: conjax
site_description: Exact Bayesian linear regression in JAX
use_directory_urls: false

theme:
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]

nav:
  - Getting started: index.md
  - The mathematics: mathematics.md
  - Uses:
      - Many regressions: many.md
      - Correlated responses: correlated.md
      - Pooling: pooling.md
      - Tuning: tuning.md
      - Fewer rows than columns: wide.md
      - Moderated variances: moderation.md
      - Drifting coefficients: drift.md
      - Embedding: embedding.md
  - Guide:
      - Noise models: noise.md
      - Inference: inference.md
      - Data frames: tables.md
      - Checking and comparing fits: diagnostics.md
      - Time in data frames: time.md
      - scikit-learn: sklearn.md
      - Scale: scale.md
      - Compilation: compilation.md
      - Files: files.md
  - Reference:
      - Accuracy and limits: accuracy.md
      - API: api.md
      - Benchmarks: benchmarks.md
      - The code: code.md
      - Changelog: changelog.md

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - admonition
  - pymdownx.details
  - pymdownx.highlight
  - pymdownx.snippets:
      base_path: .
      check_paths: true
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_section_style: list
            filters: ["!^_", "^__(call|getitem)__$"]
            heading_level: 3
            line_length: 88
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: false
            show_source: false
