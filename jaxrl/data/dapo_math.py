"""The prompt that asks for an answer in the form that the `dapo_math` reward reads."""

DAPO_PROMPT_TEMPLATE = (
    "{prompt}\n\n"
    "Work through the problem step by step. End with a line that holds only the final answer, in this form:\n"
    "Answer: <your answer>"
)
