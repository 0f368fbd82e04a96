"""Drop-in replacements for the samplers of DINOv3, VideoComposer and YourMT3. See docs/compat.md."""
