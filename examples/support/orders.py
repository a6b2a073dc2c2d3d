"""The shop's order table. Every query is bound to one customer."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_SETUP = """
CREATE TABLE IF NOT EXISTS orders (
    id INTEGER PRIMARY KEY, customer TEXT, item TEXT, dollars REAL, status TEXT);
INSERT OR IGNORE INTO orders VALUES
    (1001, 'demo', 'Desk lamp', 39, 'shipped'),
    (1002, 'demo', 'Kettle', 54, 'delivered'),
    (2001, 'other', 'Armchair', 420, 'delivered');
"""


class OrderNotFound(LookupError):
    pass


def create_orders(path: Path) -> None:
    with closing(sqlite3.connect(path)) as db:
        db.executescript(_SETUP)


@dataclass(frozen=True)
class Orders:
    path: Path
    customer: str

    def all(self) -> list[dict[str, Any]]:
        with self._transaction() as db:
            query = "SELECT id, item, dollars, status FROM orders WHERE customer = ?"
            return [dict(row) for row in db.execute(query, (self.customer,))]

    def get(self, order_id: int) -> dict[str, Any]:
        for order in self.all():
            if order["id"] == order_id:
                return order
        raise OrderNotFound(f"this customer has no order {order_id}")

    def refund(self, order_id: int) -> float:
        order = self.get(order_id)
        with self._transaction() as db:
            update = "UPDATE orders SET status = 'refunded' WHERE id = ? AND status != 'refunded'"
            if not db.execute(update, (order_id,)).rowcount:
                raise ValueError(f"order {order_id} has been refunded already")
        return float(order["dollars"])

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        # Tool calls run in parallel, so each opens its own connection and rolls back on its own.
        with closing(sqlite3.connect(self.path)) as db, db:
            db.row_factory = sqlite3.Row
            yield db
