"""LangChain indexes a few documents and finds them again, with a real embedder."""

import ollama
import openai
import pytest
from conftest import running
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_ollama import OllamaEmbeddings
from langchain_openai import OpenAIEmbeddings

ANSWERS = {
    "How do I make bread rise?": "Yeast ferments the sugar in the dough, and the gas lifts the loaf.",
    "Why did borrowing get dearer?": "The central bank raised interest rates by half a point.",
    "Which planet is the largest?": "Jupiter has more mass than the rest of the solar system's planets together.",
}


@pytest.fixture(scope="module")
def minilm():
    with running("--model", "hf:sentence-transformers/all-MiniLM-L6-v2") as server:
        yield server


@pytest.mark.parametrize("dialect", ["openai", "ollama"])
def test_documents_are_found_by_their_meaning_and_none_is_cut_in_silence(minilm, dialect):
    if dialect == "openai":
        embeddings = OpenAIEmbeddings(base_url=f"{minilm.url}/v1", api_key="unused", check_embedding_ctx_length=False)
    else:
        embeddings = OllamaEmbeddings(base_url=minilm.url, model="minilm")
    store = InMemoryVectorStore.from_texts(list(ANSWERS.values()), embeddings)
    assert {question: store.similarity_search(question, k=1)[0].page_content for question in ANSWERS} == ANSWERS
    with pytest.raises((openai.BadRequestError, ollama.ResponseError), match="602 tokens > 512"):
        store.add_texts(["A short one.", "word " * 600])
