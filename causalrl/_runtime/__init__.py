"""What every package needs in order to run: seeds, progress, effort and parallel work."""
