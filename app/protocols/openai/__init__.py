"""OpenAI's API, with the extensions that vLLM, llama-server and LitServe have made common."""
