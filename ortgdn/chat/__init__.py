"""Conversations: from messages to tokens, and from a reply to reasoning, content and tool calls."""
