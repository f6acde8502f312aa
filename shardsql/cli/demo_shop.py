"""The demo's application: ordinary SQLAlchemy models with no sharding code."""

import random
from decimal import Decimal

from sqlalchemy import BigInteger, Engine, ForeignKey, Numeric, String
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column, relationship

USER_COUNT = 500
_NAMES = ("Ada", "Bo", "Chen", "Dara", "Eli", "Femi", "Gus", "Hana", "Ivo", "Jun", "Kai")
_COUNTRIES = ("Brazil", "Canada", "India", "Japan", "Kenya", "Norway")
_PRICES = {"kettle": "34.90", "lamp": "22.50", "notebook": "4.25", "rucksack": "58.00", "umbrella": "15.75"}


class Base(DeclarativeBase):
    pass


class Product(Base):
    __tablename__ = "products"
    id: Mapped[int] = mapped_column(primary_key=True)
    name: Mapped[str] = mapped_column(String(40))
    price: Mapped[Decimal] = mapped_column(Numeric(10, 2))


class User(Base):
    __tablename__ = "users"
    id: Mapped[int] = mapped_column(BigInteger, primary_key=True)
    name: Mapped[str] = mapped_column(String(40))
    country: Mapped[str] = mapped_column(String(40))
    orders: Mapped[list[Order]] = relationship()


class Order(Base):
    __tablename__ = "orders"
    id: Mapped[int] = mapped_column(BigInteger, primary_key=True)
    user_id: Mapped[int] = mapped_column(ForeignKey("users.id"))
    product_id: Mapped[int] = mapped_column(ForeignKey("products.id"))
    total: Mapped[Decimal] = mapped_column(Numeric(10, 2))
    product: Mapped[Product] = relationship()


def insert_sample_data(engine: Engine) -> None:
    rng = random.Random(1)
    products = [Product(name=name, price=Decimal(price)) for name, price in _PRICES.items()]
    with Session(engine) as session, session.begin():
        for number in range(1, USER_COUNT + 1):
            purchases = rng.choices(products, k=rng.randint(2, 5))
            orders = [Order(product=item, total=item.price * round(rng.paretovariate(2))) for item in purchases]
            session.add(User(id=number, name=rng.choice(_NAMES), country=rng.choice(_COUNTRIES), orders=orders))
