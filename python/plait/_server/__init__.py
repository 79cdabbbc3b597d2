"""`plait serve`: OpenAI's API over a `plait.Model`, on FastAPI and uvicorn."""
