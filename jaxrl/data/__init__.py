"""Problems, prompt templates and rewards."""
