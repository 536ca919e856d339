"""Problems: files, columns and prompt templates."""
