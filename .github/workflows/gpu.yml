name: GPU

# No pull request event may be added here: only someone who can push to this repository gets code onto the GPU runner.
on:
  push:
    branches-ignore: [rudnn-history]
  workflow_dispatch:
  workflow_call:
    inputs:
      profile:
        type: string
        required: true
      seed:
        type: string
        required: true

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  measure:
    # Without a runner the job would queue for a day and fail. No other job runs then, so the run shows as skipped.
    if: ${{ vars.GPU_RUNNER == 'true' && !github.event.repository.fork }}
    runs-on: [self-hosted, gpu]
    timeout-minutes: 240
    env:
      PROFILE: ${{ inputs.profile || 'ci' }}
      SEED: ${{ inputs.seed || '0' }}
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0 # brings the history branch too
          persist-credentials: false

      - name: Install
        id: install
        run: |
          python3 -m venv .venv
          .venv/bin/pip install --constraint constraints.txt .
          echo "$PWD/.venv/bin" >> "$GITHUB_PATH"
          # The runner empties this folder after each job. In the home folder, Triton's cache would grow without end.
          echo "TRITON_CACHE_DIR=$RUNNER_TEMP/triton" >> "$GITHUB_ENV"
          echo "TORCHINDUCTOR_CACHE_DIR=$RUNNER_TEMP/inductor" >> "$GITHUB_ENV"

      - name: Restore the cases that failed on earlier nights
        if: ${{ inputs.profile == 'nightly' }}
        run: |
          mkdir -p .rudnn/results/records
          if git rev-parse --quiet --verify origin/rudnn-history:examples; then
            git archive origin/rudnn-history examples | tar -x -C .rudnn/results/records
          fi

      - name: Check
        run: >
          rudnn check --device cuda --profile "$PROFILE" --seed "$SEED" -n 8
          --history .rudnn/results/records --junit .rudnn/results/check.xml

      - name: Bench
        if: ${{ !cancelled() && steps.install.outcome == 'success' }}
        run: >
          rudnn bench --device cuda --profile "$PROFILE"
          --history .rudnn/results/records --junit .rudnn/results/bench.xml

      - name: Compile
        if: ${{ !cancelled() && steps.install.outcome == 'success' }}
        run: rudnn compile --history .rudnn/results/records --junit .rudnn/results/compile.xml

      - name: Compare with main
        if: ${{ !cancelled() && steps.install.outcome == 'success' }}
        run: |
          mkdir -p .rudnn/history
          if git rev-parse --quiet --verify origin/rudnn-history; then
            git archive origin/rudnn-history | tar -x -C .rudnn/history
          fi
          rudnn compare main .rudnn/results/records --history .rudnn/history --history .github/accepted \
            --allow-no-base --markdown | tee -a "$GITHUB_STEP_SUMMARY"

      - name: Upload the records and JUnit reports
        if: always()
        uses: actions/upload-artifact@v4
        with:
          name: rudnn-results-${{ github.run_attempt }}
          path: .rudnn/results
          include-hidden-files: true

  # A job of its own, so that the GPU runner never holds a token that can write.
  record:
    needs: measure
    if: ${{ !cancelled() && needs.measure.result != 'skipped' && github.ref == 'refs/heads/main' }}
    runs-on: ubuntu-latest
    timeout-minutes: 10
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v5
      - uses: actions/download-artifact@v5
        with:
          pattern: rudnn-results-*
          merge-multiple: true
          path: ${{ runner.temp }}/results
      - run: .github/keep-records.sh "$RUNNER_TEMP/results/records"
