"""The plugin that holds vLLM and SGLang to their grant, and the agent's side of it."""
