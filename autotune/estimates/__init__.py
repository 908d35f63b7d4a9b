"""What a study's measurements imply for what was not measured: batches, drafts, gains, speeds and costs."""
