"""The program that runs in the sandbox. It is sent there as text, so it imports only itself and the standard library.

supervisor    one for each response: takes a test, forks, and waits
  keeper      one for each test: times the solution, and reports how it ended
    solution  the response's code
"""
