MODULE_big = trickle_aes
OBJS = trickle_aes.o
SHLIB_LINK = -lcrypto

PG_CONFIG ?= pg_config
TRICKLE_INCLUDE ?= $(shell $(PG_CONFIG) --includedir-server)/extension/trickle
PG_CPPFLAGS = -I$(TRICKLE_INCLUDE)
PGXS := $(shell $(PG_CONFIG) --pgxs)
include $(PGXS)
