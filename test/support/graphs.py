"""A small property graph."""

from collections import Counter

from .database import Session

SOCIAL = """
    CREATE TABLE person (id int PRIMARY KEY, name text, age int, secret text);
    CREATE TABLE company (id int PRIMARY KEY, name text);
    CREATE TABLE knows (id int PRIMARY KEY, src int REFERENCES person, dst int REFERENCES person, since int);
    CREATE TABLE works_at (
        person int REFERENCES person, company int REFERENCES company, since int, role text,
        PRIMARY KEY (person, company)
    );
    INSERT INTO person VALUES (1, 'Ann', 30), (2, 'Bo', 40), (3, 'Cy', 25), (4, 'Di', NULL), (5, 'Ed', 50),
    (6, 'Flo', 35);
    INSERT INTO company VALUES (1, 'Acme'), (2, 'Bolt');
    INSERT INTO knows VALUES
        (1, 1, 2, 2001), (2, 2, 3, 2002), (3, 3, 1, 2003), (4, 3, 4, 2004), (5, 4, 4, 2005), (6, 2, 1, 2006),
        (7, 1, 2, 2007);
    INSERT INTO works_at VALUES (1, 1, 2000, 'boss'), (2, 1, 2010, 'cook'), (3, 2, 2020, NULL)
"""
SOCIAL_GRAPH = """
    CREATE PROPERTY GRAPH social
    VERTEX TABLES (
        person DEFAULT LABEL PROPERTIES ALL COLUMNS EXCEPT (secret) LABEL named PROPERTIES (name),
        company KEY (id) LABEL company PROPERTIES (id, name, upper(name) AS loud) LABEL named PROPERTIES (name)
    )
    EDGE TABLES (
        knows SOURCE KEY (src) REFERENCES person (id) DESTINATION KEY (dst) REFERENCES person,
        works_at SOURCE person DESTINATION company LABEL employment PROPERTIES (since, role)
    )
"""


def graph_rows(session: Session, query: str) -> Counter[str]:
    return session.contents(session.value("SELECT trickle.graph_sql(%s)", (query,)))
