# The destinations. Each is a module of its own, built where the compiler finds its library's headers.
ALL_DESTINATIONS = postgres redis nats opensearch
postgres_HEADERS = libpq-fe.h
postgres_LIBRARIES = -lpq
redis_HEADERS = hiredis/hiredis.h openssl/ssl.h
redis_LIBRARIES = -lhiredis -lssl -lcrypto
nats_HEADERS = nats/nats.h rapidjson/rapidjson.h
nats_LIBRARIES = -lnats
opensearch_HEADERS = curl/curl.h rapidjson/rapidjson.h
opensearch_LIBRARIES = -lcurl

define destination_files
$(1)_SOURCES = $(sort $(wildcard $(ROOT)/src/destinations/*.cpp $(ROOT)/src/destinations/$(1)/*.cpp))
$(1)_FILES = $(sort $(wildcard $(ROOT)/src/destinations/$(1)/trickle_$(1)*))
endef
$(foreach name,$(ALL_DESTINATIONS),$(eval $(call destination_files,$(name))))
ALL_DESTINATION_SOURCES = $(sort $(foreach name,$(ALL_DESTINATIONS),$($(name)_SOURCES)))

objects_of = $($(1)_SOURCES:$(ROOT)/%.cpp=%.o)
if_present = $(shell $(CXX) $(CPPFLAGS) -I$(includedir) $(addprefix -include ,$($(1)_HEADERS)) -M -x c++ /dev/null \
	>/dev/null 2>&1 && echo $(1))

# To choose, give DESTINATIONS on the command line.
DESTINATIONS := $(foreach name,$(if $(PGXS),$(ALL_DESTINATIONS)),$(call if_present,$(name)))
DESTINATION_MODULES = $(DESTINATIONS:%=trickle_%$(DLSUFFIX))
DESTINATION_OBJECTS = $(sort $(foreach name,$(DESTINATIONS),$(call objects_of,$(name))))
DESTINATION_FILES = $(foreach name,$(DESTINATIONS),$($(name)_FILES))

define destination_rules
trickle_$(1)$(DLSUFFIX): $(call objects_of,$(1))
	$$(CXX) $$(CXXFLAGS) -shared -o $$@ $$^ $$(LDFLAGS) $$(LDFLAGS_SL) -L$$(libdir) $($(1)_LIBRARIES)
endef
$(foreach name,$(DESTINATIONS),$(eval $(call destination_rules,$(name))))

$(DESTINATION_OBJECTS): override CPPFLAGS += -I$(includedir)
$(DESTINATION_OBJECTS): | destination-folders
-include $(DESTINATION_OBJECTS:.o=.d)

all: $(DESTINATION_MODULES)
install: install-destinations
uninstall: uninstall-destinations
clean: clean-destinations
.PHONY: destination-folders install-destinations uninstall-destinations clean-destinations

destination-folders:
	@mkdir -p $(DESTINATIONS:%=src/destinations/%)

install-destinations: $(DESTINATION_MODULES) installdirs installdirs-lib
ifneq ($(strip $(DESTINATIONS)),)
	$(INSTALL_SHLIB) $(DESTINATION_MODULES) '$(DESTDIR)$(pkglibdir)/'
	$(INSTALL_DATA) $(DESTINATION_FILES) '$(DESTDIR)$(datadir)/extension/'
endif

uninstall-destinations:
	rm -f $(addprefix '$(DESTDIR)$(pkglibdir)'/,$(DESTINATION_MODULES))
	rm -f $(addprefix '$(DESTDIR)$(datadir)/extension'/,$(notdir $(DESTINATION_FILES)))

clean-destinations:
	rm -f $(DESTINATION_MODULES) $(DESTINATION_OBJECTS) $(DESTINATION_OBJECTS:.o=.d)
