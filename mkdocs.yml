site_name: jaxguard
use_directory_urls: false  # So that site/index.html opens without a server.
exclude_docs: |
  _*
hooks: [docs/_hooks.py]

theme:
  name: material
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy]

extra_css: [style.css]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/_doctests.py]
            docstring_options: {warn_missing_types: false}
            docstring_section_style: list
            heading_level: 3
            group_by_category: false
            members_order: source
            filters: ["!^_"]
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false

not_in_nav: |
  examples/*
  LICENSE.md
nav:
  - Overview: index.md
  - tutorial.md
  - Guides:
      - guides/nan.md
      - guides/memory.md
      - guides/recompiles.md
      - guides/accumulation.md
      - guides/finetuning.md
      - guides/frameworks.md
      - guides/distributed.md
      - guides/checkpoints.md
      - guides/monitoring.md
      - guides/migrating.md
      - guides/testing.md
      - guides/shapes.md
      - guides/data.md
      - guides/deploy.md
      - guides/own-rules.md
  - Reference:
      - reference/terms.md
      - reference/checks.md
      - reference/rules.md
      - reference/commands.md
      - reference/cost.md
      - reference/probes.md
      - reference/testing.md
      - reference/gradients.md
      - reference/recording.md
      - reference/shapes.md
      - reference/staging.md
      - reference/targets.md
      - reference/tosa.md
      - reference/findings.md
      - reference/formats.md
  - The project:
      - performance.md
      - architecture.md
      - changelog.md
