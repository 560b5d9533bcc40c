# The image demo: synthetic discs to crosses.
kind: drawn
rows: 2000
holdout: 0.1
