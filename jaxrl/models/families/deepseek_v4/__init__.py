"""DeepSeek-V4. See docs/deepseek-v4.md."""
