site_name: trl-trading
strict: true
use_directory_urls: false
exclude_docs: |
  /*.py
  __pycache__/
hooks: [docs/hooks.py]
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
theme:
  name: readthedocs
  highlightjs: false  # it would load from the network
  navigation_depth: 2
extra_css: [tables.css]
markdown_extensions:
  - pymdownx.superfences
  - pymdownx.highlight: {noclasses: true}
  - toc: {permalink: true}
nav:
  - Home: index.md
  - first-run.md
  - How to:
      - data.md
      - learning.md
      - runs.md
      - results.md
      - strategies.md
      - real-account.md
      - execution.md
      - live.md
      - presets.md
      - extending.md
      - environments.md
      - export.md
  - Concepts: [market-model.md, transforms.md]
  - Studies: [systematic.md, study.md, benchmarks.md]
  - Reference: [reference.md, api.md, glossary.md, CHANGELOG.md]
  - For contributors: [contributing.md, architecture.md]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            members: true
            members_order: source
            merge_init_into_class: true
            show_if_no_docstring: true
            show_root_toc_entry: false
            show_source: false
            separate_signature: true
            show_signature_annotations: true
            docstring_options: {warnings: false}
            # Of a public class, only the members with these names are public.
            filters:
              - "^(account|actions|activities|actor|adjust|array|asset|assets|audit|balance|bar)$"
              - "^(bar_size|bars|bars_per_year|base_env|baselines|build|cancel|cash|check|choices)$"
              - "^(client_id|clock|close|closed_at|compute|config|connect|curve|decided_at|edge)$"
              - "^(edge_interval|encoder|env|equity|evaluate|experiment|extra_cost|features)$"
              - "^(fields|find_order|fit|flat|folder|folds|frames|get_dist|head|holdings|id|info)$"
              - "^(investable|is_synthetic|joint_verdict|learner|limit|limit_price|load|lookback)$"
              - "^(loss|make_env|max_quantity|members|metrics|multipliers|name|objective)$"
              - "^(observations|observe|of|on_end|on_margin|on_round|on_start|on_validation|open)$"
              - "^(orders|orders_for|p_value|path|peak|penalty|per_asset|period|plot|policy)$"
              - "^(position|potential|prepare|price|priced|prices|quantity|reason|reduce_only)$"
              - "^(report|reward|round_quantity|rounds|run|save|scheme|sentence|shape)$"
              - "^(sharpe_interval|size|specs|stamp|start|state|stop|stress|submit|take)$"
              - "^(takes_limit_orders|test|tick_size|times|to_frame|tradable|trades|train)$"
              - "^(transformed|unfilled|units|update|utility|valid|validation|verdict|warnings)$"
              - "^(weights|width|write|years_needed)$"
