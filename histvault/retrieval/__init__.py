"""Reading the archive: searches, histories, explanations and its status."""
