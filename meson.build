# Builds for the pg_config on PATH. Sources and flags are read from the Makefile when meson configures, so
# reconfigure after adding a file.
project('trickle', 'cpp', meson_version: '>=0.61', default_options: ['buildtype=debugoptimized', 'b_lundef=false'])

make = {}
foreach name : ['EXTVERSION', 'SOURCES', 'SCRIPT_PARTS', 'DATA', 'HEADERS', 'PG_CPPFLAGS', 'PG_CXXFLAGS',
                'ALL_ADDONS']
  make += {name: run_command('scripts/make-variable', name, check: true).stdout().split()}
endforeach

pg_config = find_program('pg_config')
server = {}
foreach name : ['includedir', 'libdir', 'includedir-server', 'pkglibdir', 'sharedir', 'cppflags']
  server += {name: run_command(pg_config, '--' + name, check: true).stdout().strip()}
endforeach

flags = ['-I' + server['includedir-server']] + server['cppflags'].split()
foreach flag : make['PG_CPPFLAGS'] + make['PG_CXXFLAGS']
  # Meson tracks headers by itself.
  if not flag.startswith('-M')
    flags += flag
  endif
endforeach

# The core must not see the server's headers, which the rest gets precompiled.
core = []
rest = []
foreach source : make['SOURCES']
  if source.contains('/src/core/')
    core += source
  else
    rest += source
  endif
endforeach

shared_module(
  'trickle',
  rest,
  link_whole: static_library('core', core, cpp_args: flags, pic: true),
  cpp_args: flags,
  cpp_pch: 'scripts/lib/precompiled.hpp',
  name_prefix: '',
  install: true,
  install_dir: server['pkglibdir'],
)

extension_folder = server['sharedir'] / 'extension'
custom_target(
  input: make['SCRIPT_PARTS'],
  output: 'trickle--@0@.sql'.format(make['EXTVERSION'][0]),
  command: ['cat', '@INPUT@'],
  capture: true,
  install: true,
  install_dir: extension_folder,
)
install_data('trickle.control', make['DATA'], install_dir: extension_folder)
install_data(make['HEADERS'], install_dir: server['includedir-server'] / 'extension' / 'trickle')

# Each add-on is built where the compiler finds its library's headers.
flags += '-I' + server['includedir']
foreach addon : make['ALL_ADDONS']
  own = {}
  foreach name : ['HEADERS', 'LIBRARIES', 'SOURCES', 'FILES']
    own += {name: run_command('scripts/make-variable', addon + '_' + name, check: true).stdout().split()}
  endforeach
  is_present = true
  foreach header : own['HEADERS']
    is_present = is_present and meson.get_compiler('cpp').has_header(header, args: '-I' + server['includedir'])
  endforeach
  if is_present
    shared_module(
      'trickle_' + addon,
      own['SOURCES'],
      cpp_args: flags,
      link_args: ['-L' + server['libdir']] + own['LIBRARIES'],
      name_prefix: '',
      install: true,
      install_dir: server['pkglibdir'],
    )
    install_data(own['FILES'], install_dir: extension_folder)
  endif
endforeach
