"""The `math` reward: finds the answer that a response ends on, and compares it with the label by value."""
