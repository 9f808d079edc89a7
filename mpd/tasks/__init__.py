"""Task definitions: templates, label words, labels and presets. Nothing here runs a model."""
