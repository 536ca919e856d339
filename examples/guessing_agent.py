"""An agent that plays higher or lower through any OpenAI-compatible server. It knows nothing of training."""

import re

import openai

RULES = "I am thinking of a digit from 0 to 9. You have three guesses. Reply with one digit and nothing else."
GUESSES = 3


async def play(client: openai.AsyncOpenAI, secret: int) -> float:
    """Returns the mean score of the guesses: 1 from the right one on, less by distance, and 0 for no digit."""
    messages = [{"role": "user", "content": RULES}]
    total = 0.0
    for turn in range(GUESSES):
        completion = await client.chat.completions.create(model="policy", messages=messages, max_tokens=4)
        answer = completion.choices[0].message
        digit = re.match(r"\s*([0-9])", answer.content)
        if not digit:
            hint = "Reply with a digit."
        elif int(digit[1]) == secret:
            return (total + GUESSES - turn) / GUESSES
        else:
            total += (1 - abs(int(digit[1]) - secret) / 10) / 2
            hint = "Higher." if int(digit[1]) < secret else "Lower."
        messages += [answer, {"role": "user", "content": hint}]
    return total / GUESSES
