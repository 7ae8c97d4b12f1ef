site_name: fewbits
site_dir: build/site
strict: true
use_directory_urls: false # so that links also work without a server
hooks: [scripts/site_pages.py]
watch: [README.md, kernels, packages]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer]
extra_css: [docs/site.css]

markdown_extensions:
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths:
            - kernels/src
            - packages/dtype-guard/src
            - packages/fp-quant/src
            - packages/meta-init/src
            - packages/rng-tracker/src
            - packages/scaling-meta/src
          options:
            allow_inspection: false
            filters: ["!^_", "^__(new|call)__$"]
            heading_level: 1
            merge_init_into_class: true
            separate_signature: true
            show_if_no_docstring: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

# Paths start at the repository's root. The pages under api/ are made from the docstrings.
nav:
  - Overview: README.md
  - docs/training.md
  - docs/composition.md
  - docs/migrating.md
  - docs/limits.md
  - fp-quant:
      - Guide: packages/fp-quant/README.md
      - docs/serving.md
      - docs/command.md
      - docs/activations.md
      - docs/calibration.md
      - docs/data.md
      - docs/evaluation.md
      - docs/quantization-aware-training.md
      - docs/transformers.md
      - docs/fast-decoding.md
      - docs/frameworks.md
      - docs/other-formats.md
      - docs/reading-checkpoints.md
      - docs/deepspeed.md
      - docs/file-format.md
  - scaling-meta:
      - Guide: packages/scaling-meta/README.md
      - docs/scaling-meta.md
      - docs/fp4-training.md
      - docs/training-experts.md
      - docs/training-frameworks.md
  - rng-tracker:
      - Guide: packages/rng-tracker/README.md
      - docs/rng-tracker.md
  - meta-init:
      - Guide: packages/meta-init/README.md
      - docs/meta-init.md
  - dtype-guard: packages/dtype-guard/README.md
  - kernels:
      - Guide: kernels/README.md
      - docs/formats.md
      - docs/random-streams.md
      - docs/cuda.md
  - docs/benchmarks.md
  - docs/stored-formats.md
  - API reference:
      - fp_quant: api/fewbits.fp_quant.md
      - fp_quant.hf: api/fewbits.fp_quant.hf.md
      - fp_quant.diffusers: api/fewbits.fp_quant.diffusers.md
      - fp_quant.gguf: api/fewbits.fp_quant.gguf.md
      - scaling_meta: api/fewbits.scaling_meta.md
      - scaling_meta.hf: api/fewbits.scaling_meta.hf.md
      - scaling_meta.lightning: api/fewbits.scaling_meta.lightning.md
      - scaling_meta.msamp: api/fewbits.scaling_meta.msamp.md
      - rng_tracker: api/fewbits.rng_tracker.md
      - meta_init: api/fewbits.meta_init.md
      - dtype_guard: api/fewbits.dtype_guard.md
      - kernels: api/fewbits.kernels.md
  - Contributing:
      - docs/development.md
      - docs/architecture.md
      - docs/adding-a-format.md
      - docs/adding-a-kernel.md
