"""Colours for the figures that Python draws. They read on light and dark pages alike."""

# Okabe and Ito's set for colour-blind readers, without its black and yellow.
LINES = ("#3a8fd0", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00")
ALARM = "#e5484d"
QUIET = "#8a8f98"
