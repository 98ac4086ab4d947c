# The API reference. The other pages under docs/ are read in the repository, since they link to its files.
site_name: rage
docs_dir: docs/api
site_dir: build/api
use_directory_urls: false
theme:
  name: readthedocs
  highlightjs: false
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            filters: ["!^_", "^__call__$"]
            merge_init_into_class: true
            separate_signature: true
            show_root_toc_entry: false
            show_signature_annotations: true
            show_source: false
