"""A searchable archive for Temporal workflow histories."""
