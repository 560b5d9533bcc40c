site_name: bridgematch
theme: readthedocs
nav:
  - index.md
  - Guides:
      - guides/2d-benchmarks.md
      - guides/wandb.md
      - guides/images.md
      - guides/tables.md
      - guides/single-cells.md
      - guides/conditioning.md
      - guides/time-series.md
      - guides/extending.md
  - Reference:
      - reference/python.md
      - reference/api.md
      - reference/configuration.md
      - reference/mixture-methods.md
      - reference/small-beta.md
      - reference/neural-methods.md
      - reference/paths-and-sampling.md
      - reference/from-other-libraries.md
      - reference/error-accumulation.md
      - reference/preprocessing.md
      - reference/table-files.md
      - reference/images.md
      - reference/metrics.md
      - reference/benchmarks.md
      - reference/gpus.md
      - reference/model-format.md
      - reference/limits.md
validation:
  links:
    anchors: warn
    not_found: info  # Pages also link to conf/ and scripts/. A test checks those links.
markdown_extensions:
  - toc:
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}  # as on GitHub
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            filters: ["!^_", "^__call__$"]
            docstring_options: {warn_unknown_params: true}
