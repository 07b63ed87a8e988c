"""Files, and the pytrees of serialised exports."""
