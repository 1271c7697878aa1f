site_name: coarea
site_description: Bayesian inference under constraints, with the right measure
strict: true
validation:
  omitted_files: warn
  anchors: warn
theme:
  name: readthedocs
nav:
  - Tutorial: index.md
  - When to choose coarea: choosing.md
  - Examples: examples.md
  - Your model:
      - Models and constraints: models.md
      - Inequalities and polytopes: bounds.md
      - PyMC: pymc.md
      - Stan: stan.md
      - The command line: cli.md
  - How to:
      - Sample: sampling.md
      - Weight components and modes: components.md
      - Choose a measure: fixman.md
      - Check a Jacobian: jacobian.md
      - Set a prior on a derived quantity: priors.md
      - Find a conflict: conflict.md
      - Compute a free energy: free-energy.md
      - Find a mode: modes.md
      - Predict, compare and save: workflow.md
      - Run large problems: large.md
      - Run for long, or on a cluster: long-runs.md
  - Reference:
      - Theory: theory.md
      - API: api.md
      - Limits: limits.md
      - Troubleshooting: troubleshooting.md
      - Benchmarks: benchmarks.md
      - Calibration: calibration.md
      - Contributing: contributing.md
