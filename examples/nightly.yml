# Copy this to .github/workflows/ in the repository that holds your models and their ttchop.toml.
# The job fails when something regressed or became undecided since the last run, or when the tool could not do its job.
# Its log and its saved store show the models' values, so use it in a private repository.
name: Nightly models

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:

permissions:
  contents: read

# Each run starts from the store that the last one left.
concurrency: ttchop-nightly

env:
  TTCHOP_CACHE_DIR: ${{ github.workspace }}/.ttchop-store

jobs:
  models:
    runs-on: ubuntu-24.04
    timeout-minutes: 300
    steps:
      - uses: actions/checkout@v4

      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"

      # List your models' packages there, and ttchop with its `standalone` extra.
      - name: Install
        run: pip install --no-cache-dir -r requirements.txt

      - name: Restore the store
        uses: actions/cache/restore@v4
        with:
          path: ${{ env.TTCHOP_CACHE_DIR }}
          key: ttchop-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: ttchop-

      # Models that fail (1), do not load (2) or are undecided (4) are for the diff to judge.
      # The budget ends the build in time to save its work. `public` is `out` without the models' values.
      - name: Build
        id: build
        run: |
          ttchop build --dir out --budget 14400 || [[ $? == [124] ]]
          ttchop report out --dir public --redact

      - name: Diff against the last run
        id: diff
        run: |
          if ttchop runs nightly; then
            ttchop diff nightly public --format html > diff.html || [[ $? == [14] ]]
            ttchop diff nightly public --format markdown >> "$GITHUB_STEP_SUMMARY" || [[ $? == [14] ]]
            ttchop diff nightly out
          else
            cat public/summary.md >> "$GITHUB_STEP_SUMMARY"
          fi

      - name: Make this run the next baseline
        id: tag
        if: ${{ !cancelled() && steps.build.outcome == 'success' }}
        run: |
          ttchop runs out --tag nightly
          ttchop cache gc --max-size 4G

      - name: Save the store
        if: ${{ !cancelled() }}
        uses: actions/cache/save@v4
        with:
          path: ${{ env.TTCHOP_CACHE_DIR }}
          key: ttchop-${{ github.run_id }}-${{ github.run_attempt }}

      - name: Upload the reports
        if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: ttchop
          path: |
            public
            diff.html
