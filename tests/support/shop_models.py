"""The ORM models of a small shop, which are unaware of sharding, and a layout for them."""

import datetime
import enum
from decimal import Decimal

from sqlalchemy import JSON, BigInteger, Column, ForeignKey, Numeric, String, Table, func
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, relationship

TABLES = {
    "users": {"rule": "by_user", "key": "id"},
    "orders": {"rule": "by_user", "key": "user_id"},
    "items": {"parent": "orders", "key": "order_id"},
    "user_tags": {"rule": "by_user", "key": "user_id"},
    "messages": {"rule": "by_user", "key": "sender_id"},
    "products": "broadcast",
}


class Base(DeclarativeBase):
    pass


class Status(enum.Enum):
    new = 1
    paid = 2
    cancelled = 3


user_tags = Table(
    "user_tags",
    Base.metadata,
    Column("user_id", ForeignKey("users.id", ondelete="CASCADE"), primary_key=True),
    Column("tag_id", ForeignKey("tags.id"), primary_key=True),
)


class User(Base):
    __tablename__ = "users"
    id: Mapped[int] = mapped_column(primary_key=True)
    email: Mapped[str] = mapped_column(String(80), unique=True)
    city: Mapped[str | None] = mapped_column(String(40), index=True)
    profile: Mapped[dict | None] = mapped_column(JSON)
    joined: Mapped[datetime.datetime] = mapped_column(server_default=func.now())
    version: Mapped[int] = mapped_column()
    orders: Mapped[list[Order]] = relationship(back_populates="user", cascade="all, delete", order_by="Order.number")
    tags: Mapped[list[Tag]] = relationship(secondary=user_tags, order_by="Tag.name")
    __mapper_args__ = {"version_id_col": version}  # noqa: RUF012


class Order(Base):
    __tablename__ = "orders"
    id: Mapped[int] = mapped_column(BigInteger, primary_key=True)
    user_id: Mapped[int] = mapped_column(ForeignKey("users.id"))
    number: Mapped[int] = mapped_column(unique=True)
    status: Mapped[Status] = mapped_column(default=Status.new)
    total: Mapped[Decimal] = mapped_column(Numeric(10, 2))
    user: Mapped[User] = relationship(back_populates="orders")
    items: Mapped[list[Item]] = relationship(cascade="all, delete-orphan", order_by="Item.quantity")


class Item(Base):
    __tablename__ = "items"
    id: Mapped[int] = mapped_column(BigInteger, primary_key=True)
    order_id: Mapped[int] = mapped_column(ForeignKey("orders.id", ondelete="CASCADE"))
    product_id: Mapped[int] = mapped_column(ForeignKey("products.id"))
    quantity: Mapped[int]
    product: Mapped[Product] = relationship()


class Product(Base):
    __tablename__ = "products"
    id: Mapped[int] = mapped_column(primary_key=True)
    name: Mapped[str] = mapped_column(String(40))


class Tag(Base):
    __tablename__ = "tags"
    id: Mapped[int] = mapped_column(primary_key=True)
    name: Mapped[str] = mapped_column(String(20), unique=True)


class Message(Base):
    __tablename__ = "messages"
    id: Mapped[int] = mapped_column(primary_key=True)
    sender_id: Mapped[int] = mapped_column(ForeignKey("users.id", ondelete="CASCADE"))
    recipient_id: Mapped[int] = mapped_column(ForeignKey("users.id", ondelete="CASCADE"))
    body: Mapped[str] = mapped_column(String(80))
