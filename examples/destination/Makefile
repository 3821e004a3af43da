MODULE_big = trickle_sqlite
OBJS = trickle_sqlite.o
EXTENSION = trickle_sqlite
DATA = trickle_sqlite--1.0.sql
SHLIB_LINK = -lsqlite3

PG_CONFIG ?= pg_config
TRICKLE_INCLUDE ?= $(shell $(PG_CONFIG) --includedir-server)/extension/trickle
PG_CPPFLAGS = -I$(TRICKLE_INCLUDE)
PGXS := $(shell $(PG_CONFIG) --pgxs)
include $(PGXS)
