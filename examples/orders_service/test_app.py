"""pytest.ini gives schema.yaml a throwaway cluster, and makes an unplanned scatter an error."""

from pathlib import Path

import pytest
from alembic import command
from alembic.config import Config
from fastapi.testclient import TestClient

from app import app

ALEMBIC = Config(Path(__file__).with_name("alembic.ini"))


@pytest.fixture
def client(shardsql_cluster):
    command.upgrade(ALEMBIC, "head")
    with TestClient(app) as client:
        yield client
    shardsql_cluster.delete_rows()


def test_orders(client):
    for number in range(4):
        user = client.post("/users", json={"email": f"user{number}@example.com"}).json()["id"]
        order = client.post(f"/users/{user}/orders", json={"total": "2.50"}).json()["id"]
        expected = {"id": order, "user_id": user, "total": "2.50", "status": "new"}
        assert client.get(f"/orders/{order}").json() == expected
        assert client.get(f"/users/{user}/orders").json() == [expected]
    assert client.get("/revenue").json() == {"new": "10.00"}


def test_refusals(client):
    assert client.post("/users", json={"email": "a@example.com"}).status_code == 201
    assert client.post("/users", json={"email": "A@example.com"}).status_code == 409
    assert client.post("/users/999999/orders", json={"total": "1"}).status_code == 404
    assert client.get("/orders/999999").status_code == 404


@pytest.mark.usefixtures("client")
def test_migrations_match_the_models():
    command.check(ALEMBIC)
    command.downgrade(ALEMBIC, "base")
    command.upgrade(ALEMBIC, "head")
