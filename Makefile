# Builds in place, or in any other folder with `make -f /path/to/Makefile`.
PG_CONFIG ?= pg_config
ROOT := $(patsubst %/,%,$(dir $(abspath $(lastword $(MAKEFILE_LIST)))))

# These goals install what they need, so they must work before PostgreSQL is there.
SCRIPT_GOALS = check check-all demo bench fuzz lint sanitize soak dist deb check-install

ifneq ($(filter $(SCRIPT_GOALS),$(MAKECMDGOALS)),)
.PHONY: $(SCRIPT_GOALS)
$(SCRIPT_GOALS):
	@$(ROOT)/scripts/$@ $(ARGS)
else

EXTENSION = trickle
EXTVERSION := $(shell sed -n "s/^default_version = '\(.*\)'/\1/p" $(ROOT)/trickle.control)
MODULE_big = trickle

# A layer includes only the layers before it; the install script joins their SQL in this order.
LAYERS = core pg worker audit feed pgq plan engine table scheduler relay sync live control
SOURCES = $(foreach folder,$(OBJS:.o=),$(call sources_in,$(folder)))
SCRIPT_PARTS = $(ROOT)/src/trickle.sql $(foreach layer,$(LAYERS),$(sort $(wildcard $(ROOT)/src/$(layer)/*.sql))) \
	$(ROOT)/src/last.sql

OBJS = $(LAYERS:%=src/%.o) src.o
DATA_built = trickle--$(EXTVERSION).sql
DATA = $(patsubst $(ROOT)/%,%,$(wildcard $(ROOT)/upgrade/trickle--*.sql))
HEADERS = $(patsubst $(ROOT)/%,%,$(sort $(wildcard $(ROOT)/include/*.h)))
REGRESS = $(basename $(notdir $(sort $(wildcard $(ROOT)/sql/*.sql))))
REGRESS_OPTS = --inputdir=$(ROOT) --load-extension=trickle
EXTRA_CLEAN = $(OBJS:.o=.d)

PG_CPPFLAGS = -I$(ROOT)/src -I$(ROOT)/include -DXXH_INLINE_ALL -DTRICKLE_VERSION=$(EXTVERSION)
PG_CXXFLAGS = -std=c++20 -fvisibility=hidden -fvisibility-inlines-hidden -fwrapv -fno-strict-aliasing -MMD -MP $(COPT)
SHLIB_LINK = -lstdc++

# PGXS compiles JIT bitcode without PG_CXXFLAGS, where C++20 fails.
override with_llvm = no

PGXS := $(shell $(PG_CONFIG) --pgxs)
include $(PGXS)

# Look in the checkout for sources only: objects built there may be for another PostgreSQL.
VPATH =
vpath %.cpp $(ROOT)
vpath %.control $(ROOT)

# PGXS takes objects for intermediate files, and would not make a missing one whose source is older than the library.
all: $(OBJS)
include $(ROOT)/scripts/lib/folders.mk
$(foreach object,$(OBJS),$(eval $(call folder_rule,$(object:.o=))))

src/pg.o: $(ROOT)/trickle.control

$(DATA_built): $(SCRIPT_PARTS)
	cat $^ > $@

include $(ROOT)/src/modules.mk
endif
