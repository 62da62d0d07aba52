# `make docs` builds the manual. With --strict, a broken link, anchor or name fails the build.
site_name: fnpar
site_description: Functional distributed training for JAX
site_dir: build/site
use_directory_urls: false # So that the pages also work when opened from the disk.
hooks: [docs/hooks.py]
exclude_docs: |
  *.py
  __pycache__/
not_in_nav: /repository/
watch: [README.md, configs, examples, fnpar]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default }
    - { media: "(prefers-color-scheme: dark)", scheme: slate }

extra_css: [site.css]

markdown_extensions:
  - pymdownx.highlight: { pygments_lang_class: true }
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/docstrings.py]
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: false
            show_labels: false
            show_if_no_docstring: true
            filters: ["!^_"]
            members_order: source
            group_by_category: false
            merge_init_into_class: true
            separate_signature: true
            line_length: 80
            docstring_section_style: list
            docstring_options: { warn_missing_types: false }

nav:
  - Home: index.md
  - tutorial.md
  - Guides:
      - guides/train-step.md
      - guides/loop.md
      - guides/strategies.md
      - guides/checkpoints.md
      - guides/pods.md
      - guides/large-models.md
      - guides/sparse-tables.md
      - guides/language-models.md
      - guides/insight.md
      - guides/existing-program.md
      - guides/data.md
      - guides/experiments.md
      - guides/export.md
      - guides/coming-from.md
  - Reference:
      - reference/install.md
      - reference/training.md
      - reference/strategies.md
      - reference/sparse.md
      - reference/data.md
      - reference/commands.md
      - reference/config.md
      - reference/formats.md
      - reference/environment.md
      - reference/promises.md
  - The project:
      - performance.md
      - architecture.md
      - kernels.md
