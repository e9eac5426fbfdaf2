name: Nightly

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  fresh-seed:
    uses: ./.github/workflows/gpu.yml
    permissions:
      contents: write
    with:
      profile: nightly
      seed: ${{ github.run_number }}

  sanitizer:
    needs: fresh-seed # so that it never shares the GPU with the timings
    if: ${{ !cancelled() && vars.GPU_RUNNER == 'true' && !github.event.repository.fork }}
    runs-on: [self-hosted, gpu]
    timeout-minutes: 240
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false

      - name: Install
        run: |
          python3 -m venv .venv
          .venv/bin/pip install --constraint constraints.txt .
          echo "TRITON_CACHE_DIR=$RUNNER_TEMP/triton" >> "$GITHUB_ENV"

      - name: Check under compute-sanitizer
        env:
          PYTORCH_NO_CUDA_MEMORY_CACHING: "1" # or an overrun lands unseen inside torch's pool
        run: >
          compute-sanitizer --tool memcheck --target-processes all --report-api-errors no --error-exitcode 1
          .venv/bin/rudnn check --device cuda --seed "$GITHUB_RUN_NUMBER" --timeout 900 --junit sanitizer.xml

      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: sanitizer-${{ github.run_attempt }}
          path: sanitizer.xml
