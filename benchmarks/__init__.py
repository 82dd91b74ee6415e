"""Speed and memory, measured side by side. These are run from a checkout and are not part of the package."""
