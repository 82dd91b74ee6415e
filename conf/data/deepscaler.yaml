# The set has about 40,000 competition problems. A few have an empty answer.
name: agentica-org/DeepScaleR-Preview-Dataset
skip_invalid: true
