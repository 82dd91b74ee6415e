# Generated add and subtract word problems; nothing is downloaded.
name: arithmetic
